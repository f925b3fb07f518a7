"""The eight gyms of UserRL, played through their makers' packages."""
