// An app imports Etkit alone.
@_exported import EtkitCore
