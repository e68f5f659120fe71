"""From array layouts to a validated problem. Nothing here knows a device or holds an array."""
