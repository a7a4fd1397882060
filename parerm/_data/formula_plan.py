from parerm._formula.variables import FormulaPlan as FormulaPlan  # FORWARD
from parerm._formula.variables import columns_of as columns_of  # FORWARD
