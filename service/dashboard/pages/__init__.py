"""The dashboard's routes, a module for each subject."""

from opblame.service.dashboard import sign_in
from opblame.service.dashboard.pages import models, operating, ops, runs, support, sweeps, upload, webhooks

ROUTERS = [page.router for page in (sign_in, ops, models, runs, upload, support, sweeps, operating, webhooks)]
