"""Write results as a folder of Parquet parts."""
