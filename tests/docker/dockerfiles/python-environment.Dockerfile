FROM debian-test:12
ENV VIRTUAL_ENV=/opt/venv \
    PYTHONDONTWRITEBYTECODE=1 \
    PYTHONUNBUFFERED=1
RUN python3 -m venv --without-pip $VIRTUAL_ENV
ENV PATH="$VIRTUAL_ENV/bin:$PATH"
COPY requirements*.txt ./
COPY src/calc $VIRTUAL_ENV/lib/python3.11/site-packages/calc
RUN python -c "import calc, sys; print(sys.prefix, calc.add(3, 1))" > /result
