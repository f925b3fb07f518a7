"""Questions about one long document, answered by typed actions with cited evidence."""
