"""A teacher: a stronger network that labels a site's images while an adapter is fitted."""
