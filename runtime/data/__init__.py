"""Data: roots and views of them, who last used each region, and what memory they may take."""
