"""Reads CSV files as people, spreadsheets and databases save them."""
