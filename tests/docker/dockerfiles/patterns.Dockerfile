FROM debian-test:12
COPY *.txt /texts/
COPY src/*.[cg]* /sources/
COPY tests/*/*.csv src/?ain.java /mixed/
COPY con*g /merged/
COPY tests/data/[[]old].txt /brackets/
COPY pyproject.toml absent-* /optional/
