"""Usage: gunicorn --preload wsgi"""

import os

from django.core.wsgi import get_wsgi_application

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "settings")
application = get_wsgi_application()

from fleet.views import fleet  # noqa: E402

fleet()  # connects
