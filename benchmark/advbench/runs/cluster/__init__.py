"""`--executor ray`. Workers share the output folder and the caches with the driver, and are sent only requests."""
