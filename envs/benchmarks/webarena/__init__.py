"""Adapts WebArena, tasks on self-hosted web sites in a real browser, through BrowserGym."""
