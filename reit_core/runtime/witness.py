from reit_core.runtime.identity import revisions as revisions
