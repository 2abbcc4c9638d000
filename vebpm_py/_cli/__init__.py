"""The command line: files in, tables out. No statistics live here."""
