"""Implements long-context QA, in which the policy searches one long document and answers with cited evidence."""
