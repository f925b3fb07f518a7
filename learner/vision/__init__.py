"""Turns images into the tokens and pixels that a vision-language model takes."""
