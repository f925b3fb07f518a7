"""Implements WebShop (arXiv 2207.01206), in which the policy buys what an instruction asks for in a text shop."""
