"""τ²-bench: customer service with tools and a simulated user, played and scored by its makers' package."""
