"""Builds an environment from a recipe's plug-in."""

from counterturn.envs.core.errors import require
from counterturn.envs.core.protocol import Environment
from counterturn.envs.hosting.plugins import ENVIRONMENTS, Plugin
from counterturn.envs.hosting.remote import Remote


def build_environment(plugin: Plugin) -> Environment:
    """Makes an instance of the environment, in this process or under the plug-in's own interpreter."""
    require(plugin.name, f"The recipe has no env.name. Choose from: {', '.join(ENVIRONMENTS)}, or FILE.py:Class.")
    if plugin.python:
        return Remote(plugin.python, plugin.name, plugin.options)
    environment: Environment = plugin.build(ENVIRONMENTS, Environment)
    return environment
