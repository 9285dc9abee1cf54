from .building import Run as Run
from .building import build as build
from .packaged import overlay_names as overlay_names
from .packaged import recipe_names as recipe_names
from .resolving import resolve as resolve
from .stacking import Description as Description
from .stacking import describe as describe
