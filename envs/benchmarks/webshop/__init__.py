"""WebShop (arXiv 2207.01206): buy what an instruction asks for, in a shop of text pages."""
