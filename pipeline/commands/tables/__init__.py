"""Scores and loadings as CSV, TSV or Parquet, for people who go on in R, SQL or a spreadsheet."""
