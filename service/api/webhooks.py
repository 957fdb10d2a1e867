"""Webhooks, in and out."""

from fastapi import APIRouter

from opblame.service.api.auth import guarded_router

router = guarded_router("webhooks")
signed = APIRouter(prefix="/api/v1", tags=["webhooks"])
"""For routes that check a signature in place of a token."""
