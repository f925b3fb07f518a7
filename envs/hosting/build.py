"""Builds an environment from a recipe's plug-in."""

from dataclasses import replace

from counterturn.envs.core.errors import require
from counterturn.envs.core.protocol import Environment
from counterturn.envs.data.hub import DATA_KEYS, local_data
from counterturn.envs.hosting.plugins import ENVIRONMENTS, Plugin, find_class
from counterturn.envs.hosting.remote import Remote

NO_NAME = f"The recipe has no env.name. Choose from: {', '.join(ENVIRONMENTS)}, or FILE.py:Class."


def build_environment(plugin: Plugin) -> Environment:
    """Makes an instance of the environment, in this process or under the plug-in's own interpreter."""
    require(plugin.name, NO_NAME)
    plugin = with_local_data(plugin)
    if plugin.python:
        return Remote(plugin.python, plugin.name, plugin.options)
    environment: Environment = plugin.build(ENVIRONMENTS, Environment)
    return environment


def class_of(plugin: Plugin) -> type[Environment]:
    """Returns the class of what `build_environment` makes."""
    require(plugin.name, NO_NAME)
    return Remote if plugin.python else find_class(plugin.name, ENVIRONMENTS, Environment)


def with_local_data(plugin: Plugin) -> Plugin:
    """Returns the plug-in with this machine's path in place of a Hub data set's name, and downloads that if need be."""
    paths = {key: local_data(value) for key, value in plugin.options.items() if key in DATA_KEYS}
    return replace(plugin, options=plugin.options | paths)
