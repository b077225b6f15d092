"""The report lives below the exporter, since comparing two files makes one too."""

from opferry.comparing.report import *  # noqa: F403
