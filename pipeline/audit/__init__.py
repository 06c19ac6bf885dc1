"""`verify`: a result, checked against its input by code that shares no arithmetic with the fit."""
