from olmo_hybrid_ref.patches import fla_fallback_modules as fla_stand_ins  # TEMPORARY

__all__ = ["fla_stand_ins"]
