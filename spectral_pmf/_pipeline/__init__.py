"""Complete fits: from a `Dataset`, through model optimization, to a `SegmentFit` per segment."""
