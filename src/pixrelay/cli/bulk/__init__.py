"""Runs a model over any number of files, into a folder of Parquet files, and resumes there."""
