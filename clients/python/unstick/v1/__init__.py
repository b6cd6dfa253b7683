"""Messages of the unstick.v1 API. The build generates the modules here."""
