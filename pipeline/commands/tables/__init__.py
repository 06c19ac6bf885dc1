"""Scores and loadings as CSV, TSV, Parquet or .eigenvec, for people who go on in R, SQL, PLINK or a spreadsheet."""
