"""The dashboard's pages for webhooks."""

from opblame.service.sign_in import signed_in_router

router = signed_in_router()
