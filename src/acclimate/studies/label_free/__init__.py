"""The benchmark of methods without labels: other people's networks, real shifts and uneven class mixes."""

from acclimate.studies.label_free.report import describe
from acclimate.studies.label_free.running import SitesStudy
from acclimate.studies.records import SiteRecord

STUDY: SitesStudy = SitesStudy(record=SiteRecord, profiles={"quick": {}, "cpu": {}, "paper": {}}, describe=describe)
