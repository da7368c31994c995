# pyenv reads this before it starts a program. After `pip install` it would rewrite its shims, which
# commands may only read, and so report an install that worked as a failure.
pyenv-rehash() { :; }
export -f pyenv-rehash
