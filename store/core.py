"""Opens the store, and brings its schema up to date."""

from importlib.resources import files

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from dbos import DBOS
from sqlalchemy import Connection, inspect
from sqlalchemy.exc import DBAPIError

from opblame.store.database import Database
from opblame.store.errors import StorageError
from opblame.store.files import Files
from opblame.store.queues import Queues
from opblame.store.secrets import Secrets
from opblame.store.settings import Settings
from opblame.verifier.schema.errors import InputError


class Store:
    def __init__(self, settings: Settings) -> None:
        settings.data.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.settings = settings
        self.database = Database(settings)
        self.secrets = Secrets(settings)
        try:
            self.files = Files(settings, self.database)
            self.files.check()
            self._migrate()
        except StorageError as error:
            raise InputError(f"Can't open the file store: {error}. Check OPBLAME_FILES_URL and AWS_*.") from None
        except DBAPIError as error:
            cause = str(error.orig).partition("\n")[0]
            raise InputError(f"Can't open the database {self.database.url}: {cause}") from None
        except CommandError as error:
            raise InputError(f"The database was written by a newer opblame; upgrade this one. {error}") from None
        self.queues = Queues(self.database)

    def close(self) -> None:
        self.queues.client.destroy()
        self.database.engine.dispose()

    def _migrate(self) -> None:
        with self.database.migrating():
            with self.database.write() as session:
                self.is_new = not inspect(session.connection()).has_table("alembic_version")
                config = alembic_config(session.connection())
                config.attributes["secrets"] = self.secrets
                command.upgrade(config, "head")
            if tables := config.attributes.get("vacuum"):
                self.database.vacuum(tables)
            DBOS.migrate(self.database.url.render_as_string(hide_password=False))


def alembic_config(connection: Connection) -> Config:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(files("opblame.migrations")).replace("%", "%%"))
    return config
