"""The built-in credit methods, with one file or folder for each."""
