"""From a Run to what people read. `report` decides what is said; each other module writes one format."""
