"""Pictures of what a model has learned.

Each function returns a matplotlib figure: a new one, or that of the axes given as `ax`.
"""

from dlcore.viz.deconvnet import projections
from dlcore.viz.figures import feature_maps, filters, nearest, occlusion, regions

__all__ = ["feature_maps", "filters", "nearest", "occlusion", "projections", "regions"]
