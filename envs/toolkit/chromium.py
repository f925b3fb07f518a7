"""Holds the settings that the environments which start Chromium share."""

OWN_WINDOW = "WebUIOmniboxPopup,WebUIOmniboxAimPopup,PreloadTopChromeWebUI,InitialWebUI,WebUIReloadButton"
"""Features that render parts of its own window, which nobody sees and which take a third of a screenshot's time."""
