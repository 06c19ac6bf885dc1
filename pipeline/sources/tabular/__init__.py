"""Tables, through PyArrow: which columns are features, and how each kind of file gives its rows."""
