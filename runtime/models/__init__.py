"""Cost models: how long a task will take, learned from the tasks that ran, and kept on disk."""

from startile.runtime.models.catalog import Models
from startile.runtime.models.model import CALIBRATED, Model, ModelKey
from startile.runtime.models.store import Store, StoredModel

__all__ = ["CALIBRATED", "Model", "ModelKey", "Models", "Store", "StoredModel"]
