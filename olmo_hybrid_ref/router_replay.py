from olmo_hybrid_ref.hooks import RoutingOverride  # TEMPORARY
from olmo_hybrid_ref.patches import override_routing

__all__ = ["RoutingOverride", "override_routing"]
