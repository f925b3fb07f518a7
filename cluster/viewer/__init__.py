"""The page that shows a run: its curves, its episodes, and the credit of each turn."""
