"""The actor that hosts one rank of the learner."""
