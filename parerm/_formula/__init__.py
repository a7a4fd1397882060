"""Model formulas. The text is data: it is parsed, never run.

``Formula`` is the checked text. ``FormulaPlan`` is a formula bound to a table's columns, and turns
rows into batches. ``FormulaSchema`` adds what all rows decide, and turns batches into designs.
"""
