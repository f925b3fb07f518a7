"""How well a method's advantages agree with what forks say that each turn was worth."""
