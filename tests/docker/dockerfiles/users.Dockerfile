FROM debian-test:12
ARG UID=1001
RUN groupadd -g 2002 dev && groupadd extra && useradd -u $UID -g dev -G extra -m agent
USER agent
RUN id > ~/first && echo $HOME > ~/home
USER 4242:4343
RUN id -u > /tmp/second; id -g >> /tmp/second; echo $HOME >> /tmp/second
USER root
RUN echo $HOME > /third
USER ${UID}:dev
