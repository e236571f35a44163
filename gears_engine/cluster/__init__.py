"""Scale-out on Ray: one whole engine per GPU, fed item by item by the process that writes the run folder."""

from gears_engine.cluster.connection import connected, require_ray
from gears_engine.cluster.dispatcher import Dispatcher

__all__ = ["Dispatcher", "connected", "require_ray"]
