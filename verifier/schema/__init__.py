"""Options, reports and fingerprints. Cheap to import, and all of the verifier that the service may import."""
