"""Other libraries' spellings of operators that have cases of their own."""
