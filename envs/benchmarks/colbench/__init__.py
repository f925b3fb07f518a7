"""Write a function or a web page for a user who has to be asked what they want."""
