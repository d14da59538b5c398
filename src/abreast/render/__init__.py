"""From a Run to what people read. `report` and `charts` decide what is said, and `files` lists the formats."""
