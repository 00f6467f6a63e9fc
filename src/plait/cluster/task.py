"""A client's connections to one worker: a stream for each device, and links for what must not queue behind ops."""

import dataclasses
from collections import deque
from contextlib import suppress

from plait.base.errors import Error, ResourceExhausted, Unavailable
from plait.base.names import DeviceName
from plait.cluster.keys import Key
from plait.cluster.net import messages as m
from plait.cluster.net.link import Link
from plait.cluster.remote.keeper import Keeper
from plait.cluster.remote.stream import Stream


class Task:
    def __init__(
        self, name: DeviceName, address: str, key: Key | None, silence: float, keeper: Keeper, seconds: float
    ) -> None:
        self.name, self.address, self._key, self._silence = name, address, key, silence
        self.streams: dict[DeviceName, Stream] = {}
        self._closing: m.Failure | None = None
        self._links = {first := Link(str(name), address, key, silence, None, seconds)}
        self._idle, self.welcome = deque([first]), first.welcome
        try:
            for short_name in self.welcome.devices:
                local = DeviceName.parse(short_name)
                full = dataclasses.replace(name, type=local.type, index=local.index)
                link = Link(str(full), address, key, silence, short_name, seconds)
                self.streams[full] = Stream(link, self.ask, keeper)
        except BaseException:
            self.close()
            raise

    def ask(self, question: m.Question, seconds: float = m.MAX_SECONDS) -> m.Reply:
        """Each question has a link to itself, since its answer may be long in coming."""
        link = self._idle_link(min(seconds, self._silence, m.CONNECT_SECONDS))
        link.silence = min(seconds, self._silence)
        slot = link.send(question)
        try:
            link.wait(slot.__len__)
        except BaseException:  # hanging up is how a question is taken back
            self._discard(link)
            raise
        self._idle.append(link)
        if slot[0].failure:
            raise slot[0].failure.error()
        return slot[0]

    def _idle_link(self, seconds: float) -> Link:
        with suppress(IndexError):
            while (link := self._idle.pop()).failure or link.channel.is_hung_up():
                self._discard(link)
            return link
        if not self._closing:
            link = Link(str(self.name), self.address, self._key, self._silence, None, seconds)
            self._links.add(link)
        if self._closing:  # perhaps since the line above
            self.close()
            raise self._closing.error()
        if link.welcome.boot != self.welcome.boot:
            self._discard(link)
            raise Unavailable(f"{self.name} at {self.address} has restarted; call the cluster's recover or update")
        return link

    def _discard(self, link: Link) -> None:
        link.close()
        self._links.discard(link)

    def silence_error(self, seconds: float = m.MAX_SECONDS) -> Error | None:
        """Why the worker that this connected to does not answer now, if it does not."""
        try:
            self.ask(m.Status(0), seconds)
        except ResourceExhausted:  # it answers, if only to say that it takes no more connections
            pass
        except Error as error:
            return error
        return None

    def error(self, seconds: float = m.MAX_SECONDS) -> Error | None:
        """Why its devices cannot be used, if they cannot."""
        for link in [stream.link for stream in self.streams.values()]:
            if link.failure:
                return link.failure.error()
            if link.channel.is_hung_up():
                return Unavailable(f"{link.name} at {self.address} is unavailable: the connection is closed")
        return self.silence_error(seconds)

    def close(self, error: Error | None = None) -> None:
        self._closing = self._closing or m.Failure.of(error or Unavailable(f"the connection to {self.name} was closed"))
        for link in [*self._links, *[stream.link for stream in self.streams.values()]]:
            link.close(self._closing.error())
