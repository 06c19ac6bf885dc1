"""Applying a fitted result: new data to scores, and scores back to data."""
